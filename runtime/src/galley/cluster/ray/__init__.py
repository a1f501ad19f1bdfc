"""The `ray` launcher makes each rank and each sampler replica a Ray actor in a placement group."""
