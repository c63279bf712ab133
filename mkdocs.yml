site_name: driftwise
site_description: Keep a vision model accurate while its input drifts, without labels.
# Pages link to files, so that the built site also opens from a folder.
use_directory_urls: false

# The site loads nothing from other hosts. Web fonts, `repo_url` and Mermaid diagrams all would.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: teal }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal }
extra_css: [manual.css]

validation:
  links: { anchors: warn, absolute_links: warn, unrecognized_links: warn }

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - cyclopts
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # `adapt` describes the keywords that it passes on, which have no annotation there.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Three jobs:
      - A YOLO on a camera: camera.md
      - A classifier at a new site: new-site.md
      - Comparing a method with the papers': compare.md
  - The demo: tutorial.md
  - Decide:
      - Assess it without labels: assess.md
      - Load or train a model: models.md
      - Read your data: data.md
  - Other tasks:
      - Overview: tasks.md
      - Segmentation: segmentation.md
      - Detection: detection.md
      - Zero-shot models: zero-shot.md
  - Deploy:
      - Adapt in your program: deployment.md
      - ONNX files and other runtimes: deployed.md
      - Watch its health: health.md
      - Label images and video: predict.md
      - Export a model: export.md
      - Serve many cameras: serve.md
      - Make it fast: speed.md
  - Research:
      - Write a method: own-method.md
      - Run a sweep: sweeps.md
      - Use the benchmarks: benchmarks.md
      - Reproduce the papers: reproduce.md
  - Reference:
      - Methods and settings: methods.md
      - Results and metrics: results.md
      - Commands: reference/commands.md
      - Adapters: reference/adapters.md
      - Parts of a method: reference/core.md
      - Data, models and runs: reference/library.md
  - Explanation:
      - How auto works: auto.md
      - The papers' claims, tested: evidence.md
      - Architecture: architecture.md
