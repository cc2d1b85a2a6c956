project:
  type: website
  output-dir: _docs
  render: [index.ipynb, "guides/*.ipynb"]

format:
  html:
    theme: { light: cosmo, dark: darkly }
    toc: true

website:
  title: trainlib
  navbar:
    search: true
  sidebar:
    style: floating
    contents:
      - index.ipynb
      - guides/quickstart.ipynb
      - guides/reference.ipynb
      - guides/coming_from.ipynb
      - section: Guides
        contents:
          - guides/data.ipynb
          - guides/shards.ipynb
          - guides/resuming.ipynb
          - guides/steering.ipynb
          - guides/diagnosis.ipynb
          - guides/tools.ipynb
          - guides/scaling.ipynb
      - section: Examples
        contents:
          - guides/language.ipynb
          - guides/music.ipynb
          - guides/fine_tuning.ipynb
          - guides/segmentation.ipynb
          - guides/forecasting_flow.ipynb
      - section: The project
        contents:
          - guides/performance.ipynb
          - guides/run_format.ipynb
          - guides/limits.ipynb
          - guides/contributing.ipynb
