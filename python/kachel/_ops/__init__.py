"""The public functions of the operators, a module for each family. Each names its arguments and passes them to `call`.

Unless a docstring says otherwise, arrays are bfloat16, float16 or float32 with any strides, a row is the last
dimension, and the arithmetic is float32. `out` is written and returned, and must not overlap an input. `out_dtype`
defaults to the type of `out`, else of x. The work goes to the current stream of the arrays' framework.
"""
