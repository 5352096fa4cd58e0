site_name: jgnnlimit
site_description: What message-passing networks converge to on large random graphs, and how fast
strict: true
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/typeset.py]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_root_full_path: false
            show_root_members_full_path: false
            show_source: false
            show_bases: false
            members: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false, returns_multiple_items: false}
nav:
  - What does it converge to?:
      - The paper in one page: index.md
      - Your PyG model: pytorch-geometric.md
      - Your own layer: own-layer.md
      - Noisy features: noise.md
      - Sparse graphs: sparse-graphs.md
      - Positional encodings: positional-encodings.md
  - How much is enough?:
      - How many nodes?: how-many-nodes.md
      - How large a subgraph?: own-graph.md
      - Which fan-out?: fan-out.md
      - How many points?: point-clouds.md
  - Can I trust this number?:
      - The limit's error: limit.md
      - Measured, predicted or proved: theory.md
      - Accuracy of the advice: results/prediction.md
  - How do I run it at scale?:
      - Studies: studies.md
      - Many seeds: vmap.md
      - Training: training.md
      - Train at infinite size: infinite-size.md
      - Several devices: devices.md
      - Performance: performance.md
  - The paper and its results:
      - Models, layers and conventions: concepts.md
      - From the paper to the code: paper.md
      - The proof of the bound: proof.md
      - The rate of max: results/max.md
      - Published results: results/published.md
      - Convergence after training: results/training.md
  - API reference:
      - Models and graphs: api/models.md
      - Layers: api/layers.md
      - Limits: api/limits.md
      - Studies and training: api/studies.md
      - Theory: api/theory.md
  - Development: development.md
