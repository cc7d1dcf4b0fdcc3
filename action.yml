name: gqa-convert
description: Run a gqa-convert recipe, and stop the job if the model fails its gates.

inputs:
  recipe:
    description: Path of the recipe.
    required: true
  hf-token:
    description: Hub token, for gated sources and for pushing.
    default: ""
  python-version:
    description: The Python to install.
    default: "3.15"

outputs:
  out:
    description: The output folder.
    value: ${{ steps.run.outputs.out }}
  verdict:
    description: close, degraded or collapsed; empty if nothing was measured.
    value: ${{ steps.run.outputs.verdict }}
  kl:
    description: Mean KL from the source.
    value: ${{ steps.run.outputs.kl }}
  perplexity-ratio:
    description: Perplexity over the source's.
    value: ${{ steps.run.outputs.perplexity_ratio }}
  url:
    description: Where the model was pushed.
    value: ${{ steps.run.outputs.url }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/gqa-convert-cache
        key: gqa-convert-${{ runner.os }}-${{ hashFiles(inputs.recipe) }}
        restore-keys: gqa-convert-${{ runner.os }}-
    - name: Install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/gqa-convert"
        "$RUNNER_TEMP/gqa-convert/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
    - id: run
      name: Run the recipe
      shell: bash
      env:
        RECIPE: ${{ inputs.recipe }}
        GIVEN_TOKEN: ${{ inputs.hf-token }}
      run: |
        export HF_TOKEN="${GIVEN_TOKEN:-${HF_TOKEN:-}}"
        export HF_HUB_CACHE="$RUNNER_TEMP/gqa-convert-cache/hub"
        export GQA_CONVERT_CACHE="$RUNNER_TEMP/gqa-convert-cache/own"
        "$RUNNER_TEMP/gqa-convert/bin/python" "$GITHUB_ACTION_PATH/scripts/action.py"
