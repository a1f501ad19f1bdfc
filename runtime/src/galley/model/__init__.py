"""Hugging Face model folders: finding, reading, trimming and writing them, and running one."""
