# For RL Zoo:
#   python -m rl_zoo3.train --algo sac --env Pendulum-v1 --conf-file integrations/sb3/zoo_sac.yml
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 6000
  n_envs: 2
  gradient_steps: -1
  learning_rate: 0.003
  batch_size: 128
  gamma: 0.98
  tau: 0.02
  policy_kwargs: dict(net_arch=[64, 64])
  buffer_size: 1200
  # The Zoo evaluates this string in a module that has imported importlib, but not replaycompact.
  replay_buffer_class: importlib.import_module("replaycompact.integrations.sb3").PrioritizedReplayBuffer
  replay_buffer_kwargs:
    priority: {kind: Proportional, alpha: 0.6, beta: 0.4}
  callback:
    - replaycompact.integrations.sb3.PrioritizedReplayCallback: {log_every: 1000}
