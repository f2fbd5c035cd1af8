"""What `kachel.nn.fuse` makes of a language model of transformers. None of it imports that before it has a model."""
