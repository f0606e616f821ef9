import opspec_native

print(opspec_native.info().cuda)  # such as "not built" or "built, 1 GPU"
