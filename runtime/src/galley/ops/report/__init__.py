"""Renders runs as a page or a picture. It reads only their journals, and needs no torch."""
