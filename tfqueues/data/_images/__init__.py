"""Listing, decoding, cropping and normalizing images."""
