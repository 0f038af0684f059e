"""transformers' models, and what Greenroom puts around them."""
