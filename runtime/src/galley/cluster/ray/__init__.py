"""The `ray` launcher. Ray finds the nodes and carries the calls; a Host on each runs the ranks."""
