# expect: clean
from jax.extend.core import Primitive
from jax.interpreters import mlir
from pod import draw, jax, put

double = Primitive("double")
double.def_abstract_eval(lambda x: x)
mlir.register_lowering(double, mlir.lower_fun(lambda x: x + x, multiple_results=False))

jax.jit(lambda x: double.bind(x).sum())(put(draw(8), "data"))
