# Which folder may include which. Most rules list what a folder may include, and refuse the rest.
id: public-api
language: cpp
severity: error
message: The public API includes only itself, and nothing of backend/.
files: ["include/ottava/**"]
ignores: ["include/ottava/backend/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/((formats|fused|optim)/)?\w+\.h)' }
---
id: backend-contract
language: cpp
severity: error
message: An installed header includes only installed headers.
files: ["include/ottava/backend/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/)' }
---
id: kernels
language: cpp
severity: error
message: Shared arithmetic includes only ottava/ and kernels/.
files: ["src/kernels/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/|kernels/)' }
---
id: core
language: cpp
severity: error
message: The core includes only ottava/, kernels/ and core/.
files: ["src/core/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/|kernels/|core/)' }
---
id: audit
language: cpp
severity: error
message: The audit shares no arithmetic with the kernels that it checks.
files: ["src/audit/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/|core/runtime/|audit/)' }
---
id: cpu
language: cpp
severity: error
message: The CPU back end includes only ottava/, kernels/ and cpu/.
files: ["src/cpu/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/|kernels/|cpu/)' }
---
id: cuda
language: cpp
severity: error
message: The CUDA back end includes only ottava/, kernels/ and cuda/.
files: ["src/cuda/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/|kernels/|cuda/)' }
---
id: host
language: cpp
severity: error
message: HostContext includes only ottava/ and the choice of an instruction set.
files: ["src/host/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/|cpu/common/isa\.h)' }
---
id: torch
language: cpp
severity: error
message: The operators include only ottava/ and their own folder.
files: ["src/torch/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/|\w+\.h)' }
---
id: common
language: cpp
severity: error
message: A back end's common/ includes none of its subjects.
files: ["src/*/common/**"]
rule:
  kind: preproc_include
  has:
    kind: string_literal
    not: { regex: '^"(ottava/|kernels/|(cpu|cuda)/common/)' }
---
id: optim-below-weights
language: cpp
severity: error
message: The optimizer does not know of packed weights, which are one of its stores.
files: ["src/*/optim/**", "include/ottava/optim/**", "include/ottava/backend/optim.h"]
rule:
  kind: preproc_include
  has:
    field: path
    regex: 'weights[/.]|packing\.h'
---
id: kernels-know-no-recipes
language: cpp
severity: error
message: Kernels take jobs, and know nothing of recipes or layers.
files: ["src/kernels/**", "src/cpu/**", "src/cuda/**", "include/ottava/backend/**"]
rule:
  kind: preproc_include
  has:
    field: path
    regex: 'ottava/(recipe|steps|linear|grouped|observer|audit|fused/block)\.h'
---
id: pytorch-stays-in-torch
language: cpp
severity: error
message: Only src/torch/ includes PyTorch.
files: ["include/**", "src/**"]
ignores: ["src/torch/**"]
rule:
  kind: preproc_include
  has:
    field: path
    regex: '^.(torch|ATen|c10)/'
---
id: cuda-runtime-stays-in-cuda
language: cpp
severity: error
message: Only src/cuda/ includes the CUDA runtime and cuBLAS.
files: ["include/**", "src/**"]
ignores: ["src/cuda/**"]
rule:
  kind: preproc_include
  has:
    field: path
    regex: '^.(cuda_runtime|cublas)'
---
id: one-spelling
language: cpp
severity: error
message: Write the project's headers in quotes and from their root, so that the other rules see them.
files: ["include/**", "src/**"]
rule:
  kind: preproc_include
  has:
    field: path
    regex: '\.\./|^<(ottava|kernels|core|audit|cpu)/'
