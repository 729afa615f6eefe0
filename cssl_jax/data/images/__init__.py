"""From a file to pixels: decoding, and the cache."""
