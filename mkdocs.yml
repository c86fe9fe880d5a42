site_name: jmp_scaling
nav:
  - Start: index.md
  - Guides:
      - train-step.md
      - loss-scaling.md
      - frameworks.md
      - fine-tuning.md
      - memory.md
      - formats.md
      - tuning.md
      - recipes.md
      - devices.md
      - checkpoints.md
      - troubleshooting.md
      - migrating.md
  - Reference:
      - autocast.md
      - rewrites.md
      - delicate.md
      - roles.md
      - attention.md
      - hardware.md
      - benchmarks.md
      - api.md
      - contributing.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
