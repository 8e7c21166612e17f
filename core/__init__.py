"""The basics that every other layer uses. They import no other layer, except when a user opens or shows a `Result`.

Start with `grid`, the boxes and chunk arithmetic that most code is written in.

- How a job ends: `errors` and `result`, and `control` for a suspension.
- What users give: `validation` checks it, and `named_axes` reads values such as z:1,y:2,x:2.
- What they are shown: `formatting`, `redaction` and `logs`.
- Numbers: `digest` sums the hashes of each output chunk's inputs, `records` copies tables quickly, and `base64_float`
  is xarray's form of a float.
- This machine: `cgroups` and `memory` say what the process may use, `cuda_support` what to install, `native` where the
  C libraries are, and `version` which Tilewright is installed.
"""
