"""The tests of released families import from here. The code is in `galley.ops.verify`."""
