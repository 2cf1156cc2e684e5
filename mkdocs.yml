site_name: vpntk
site_description: Differentially private synthetic images and classifiers
strict: true
# The built pages can then be read from disk, without a server.
use_directory_urls: false
exclude_docs: |
  *.py
  *.toml
  __pycache__/
hooks: [docs/hooks.py]

theme:
  name: readthedocs
  navigation_depth: 3

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels, shards]
          options:
            extensions: [griffe_sphinx] # Reads the `#:` comments of attributes.
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
