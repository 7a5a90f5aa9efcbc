"""n-step returns, summed as steps are added: a collector, and its kernel on each back end."""
