"""A package, so that a peer that installs its own `tests` cannot shadow this one."""
