"""Offers the policy to a user's own program through OpenAI's protocol."""
