"""The pool of live episodes, and the engine that samples them."""
