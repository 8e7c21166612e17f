"""The basics that every other layer uses. Nothing here imports another layer.

`errors` and `result` say how a job ends, and `control` how it is suspended. `grid` has the boxes and chunk arithmetic
that most code is written in, so start there. `digest` sums the hashes of each output chunk's inputs, and `records`
copies tables. `validation` checks what users give. `formatting`, `redaction` and `logs` shape what they are shown.
`cgroups` and `memory` say what this process may use, and `cuda_support` what to install.
"""
