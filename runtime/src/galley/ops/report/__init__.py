"""Runs as a page or a picture. This reads only their journals, and needs no torch."""
