"""What this family needs on each platform."""
