"""From rows of data to prompts of token ids."""
