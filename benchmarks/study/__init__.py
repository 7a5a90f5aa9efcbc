"""Which rows to keep, on MinAtar with DQN and MuJoCo with TD3. `rule.py` says how it is judged."""
