site_name: AGL
site_description: Train AI agents as they already are
site_dir: build/site
strict: true
exclude_docs: "*.py\n__pycache__/"
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: indigo}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo}
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format }
  - tables
  - toc
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core/src, algorithms/rl/src, backends/renderer/src, environments/src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            show_signature_annotations: true
            members_order: source
            filters: ["!^_"]
nav:
  - Overview: index.md
  - Start:
      - install.md
      - tutorial.md
      - production.md
      - concepts.md
      - choosing.md
      - examples.md
  - Agents:
      - your-agent.md
      - frameworks.md
      - coding-agents.md
      - images.md
  - Environments:
      - environments.md
      - mcp.md
      - reasoning-gym.md
      - verifiers.md
      - simulated-users.md
  - Tasks and rewards:
      - datasets.md
      - import.md
      - tasks.md
      - rewards.md
      - judge.md
  - Training:
      - algorithms.md
      - signal.md
      - prompts.md
      - models.md
      - runs.md
  - The result:
      - seeing.md
      - troubleshooting.md
      - report.md
      - hosting.md
  - More hardware:
      - clusters.md
      - tinker.md
      - scaling.md
  - Reference:
      - reference.md
      - settings.md
      - apis.md
      - api.md
      - results.md
      - performance.md
      - agent-lightning.md
  - Extend:
      - plugins.md
      - plugins/algorithm.md
      - plugins/engine.md
      - plugins/adapter.md
      - plugins/environment.md
      - plugins/extras.md
      - plugins/infrastructure.md
      - architecture.md
