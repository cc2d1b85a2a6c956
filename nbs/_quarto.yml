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
      - section: Start
        contents:
          - guides/quickstart.ipynb
          - guides/coming_from.ipynb
      - section: Bring data
        contents:
          - guides/data.ipynb
          - guides/shards.ipynb
      - section: Keep a run going
        contents:
          - guides/resuming.ipynb
          - guides/steering.ipynb
      - section: Make it better
        contents:
          - guides/diagnosis.ipynb
          - guides/tools.ipynb
      - guides/scaling.ipynb
      - section: Examples
        contents:
          - guides/fine_tuning.ipynb
          - guides/recipes.ipynb
          - guides/language.ipynb
          - guides/music.ipynb
          - guides/segmentation.ipynb
          - guides/forecasting_flow.ipynb
      - section: Look up
        contents:
          - guides/reference.ipynb
          - guides/limits.ipynb
          - guides/performance.ipynb
          - guides/run_format.ipynb
      - guides/contributing.ipynb
