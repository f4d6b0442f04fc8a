"""One module per suite, found by its file name. Its docstring says what is timed; it defines

    def shapes(options: Options) -> list[Shape]
    def cases(shape: Shape, options: Options) -> Iterator[Case]

`shapes` lists the default shapes, all with the same number of axes. Under `options.quick` it lists
a single one that takes no more than a moment on a CPU.
"""
