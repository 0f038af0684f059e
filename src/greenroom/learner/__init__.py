"""One role's forward, backward and optimizer, and where its tensors live."""
