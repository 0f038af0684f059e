"""PPO's arithmetic, as pure functions: no model, file or device."""
