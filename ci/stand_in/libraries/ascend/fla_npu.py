"""A stand-in. Galley only asks whether it is installed, and MindSpeed makes the calls."""
