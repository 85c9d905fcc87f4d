site_name: AGL
site_description: Train AI agents as they already are
site_dir: build/site
strict: true
exclude_docs: "*.py\n__pycache__/"
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: indigo}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo}
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, toc]
nav:
  - First run: index.md
  - Train:
      - your-agent.md
      - frameworks.md
      - models.md
      - rewards.md
      - environments.md
      - algorithms.md
      - prompts.md
      - seeing.md
      - troubleshooting.md
  - Scale:
      - scaling.md
      - clusters.md
  - Reference:
      - reference.md
      - settings.md
      - apis.md
      - architecture.md
      - plugins.md
      - results.md
      - performance.md
      - agent-lightning.md
