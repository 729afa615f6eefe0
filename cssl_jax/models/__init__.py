"""Networks. Every module takes arrays shaped [view, image, ...] and a `train` flag."""
