"""What happens around a run: verify, doctor, submit, nightly and report."""
