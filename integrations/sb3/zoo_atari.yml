# For RL Zoo:
#   python -m rl_zoo3.train --algo dqn --env BreakoutNoFrameskip-v4 \
#       --conf-file integrations/sb3/zoo_atari.yml
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 10000000
  buffer_size: 1000000
  learning_starts: 100000
  target_update_interval: 1000
  exploration_final_eps: 0.01
  # The Zoo evaluates this string in a module that has imported importlib, but not replaycompact.
  replay_buffer_class: importlib.import_module("replaycompact.integrations.sb3").PrioritizedReplayBuffer
  replay_buffer_kwargs:
    frames: {stack: 4}
  callback:
    - replaycompact.integrations.sb3.PrioritizedReplayCallback
