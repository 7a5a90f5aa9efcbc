site_name: replaycompact
site_description: A prioritized replay buffer for PyTorch that compacts in place
strict: true
# Links name their files, so that site/index.html opens without a server.
use_directory_urls: false

nav:
  - Start here:
      - Install and first example: index.md
      - The replay buffer: buffer.md
      - Pitfalls: pitfalls.md
      - Beside other libraries: comparison.md
      - Upgrading: upgrading.md
  - Frameworks:
      - Stable-Baselines3: sb3.md
      - CleanRL: cleanrl.md
      - TorchRL: torchrl.md
      - Gymnasium: gymnasium.md
  - Recipes:
      - Hindsight, world models and mixtures: samplers.md
      - Recurrent agents: sequences.md
      - Demonstrations and datasets: datasets.md
      - Atari in less memory: atari.md
      - Storing each frame once: frames.md
      - Larger than memory: disk.md
      - A GPU simulator: simulators.md
      - Many machines, on Ray: ray.md
      - Saving and resuming: checkpoints.md
      - Reading and rewriting by key: keys.md
      - Background threads: background.md
      - torch.compile and CUDA graphs: compile.md
      - Compacting your own arrays: compaction.md
  - Reference:
      - reference/buffer.md
      - reference/priority.md
      - reference/retention.md
      - reference/samplers.md
      - reference/sequences.md
      - reference/background.md
      - reference/simulators.md
      - reference/compaction.md
      - reference/checkpoint-format.md
      - Adapters:
          - reference/sb3.md
          - reference/cleanrl.md
          - reference/torchrl.md
          - reference/gymnasium.md
          - reference/ray.md
  - How it works:
      - What to keep: retention.md
      - Benchmarks: benchmarks.md
      - Start-up and the kernel cache: startup.md
      - Architecture: architecture.md

# A strict build fails at any warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # or every page would fetch fonts from Google
  features: [navigation.tabs, navigation.tabs.sticky, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks: [scripts/site_links.py, scripts/site_lists.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/site_reference.py]
            docstring_section_style: list
            # One entry may describe several arguments, as "alpha, beta, eps: ...".
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_", "^__(len|getitem|call)__$", "!^batch_type$"]
            inherited_members: true
            members_order: alphabetical
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
