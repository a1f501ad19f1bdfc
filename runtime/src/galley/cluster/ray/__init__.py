"""The `ray` launcher makes each rank and each vLLM replica a Ray actor in a placement group."""
