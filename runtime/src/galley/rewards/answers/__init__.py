"""Finds the final answer in a response, and compares it with a reference.

`statements`, `prose` and `choices` find what was stated. `notation`, `numerals`, `numbers` and
`units` read it. `equality` compares it, and leaves formulas to math-verify through `symbolic`.
"""
