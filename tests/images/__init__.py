"""Tests of reading, decoding and normalizing images."""
