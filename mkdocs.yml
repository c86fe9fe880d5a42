site_name: jmp_scaling
nav:
  - index.md
  - loss-scaling.md
  - train-step.md
  - fine-tuning.md
  - autocast.md
  - roles.md
  - delicate.md
  - attention.md
  - formats.md
  - tuning.md
  - frameworks.md
  - devices.md
  - checkpoints.md
  - troubleshooting.md
  - migrating.md
  - benchmarks.md
  - contributing.md
  - api.md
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
