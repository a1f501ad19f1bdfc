"""A stand-in for a GPU or an NPU that computes on the CPU and refuses what the hardware refuses.

All memory is the host's. A tag on each storage says which device would hold it (`memory`). One
torch mode translates Python's requests for a device into tags (`functions`), and another checks
every operator against them (`operators`).
"""
