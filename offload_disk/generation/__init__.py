"""From a request's settings to finished media: arguments, inputs, sampling, metadata and files.

`request.Request` is what is asked for, `arguments.Calls` checks it against a pipeline, and `model.LoadedModel` runs its
jobs. An error names a setting as the commands spell it, such as `--steps`. This file imports nothing, so that the
commands can use `request` and `limits` and still answer `--help` at once.
"""
