"""The built-in algorithms. Each is a function that makes one step with a `galley.Session`."""
