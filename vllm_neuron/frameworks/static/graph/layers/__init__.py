"""The layers that a static graph needs in another form than transformers gives them."""
