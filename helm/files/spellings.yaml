# vLLM's and SGLang's names for the flags by which the chart counts a pool's GPUs, with the name that each stands for.
data-parallel: data-parallel-size
device: devices
dp: data-parallel-size
dp-size: data-parallel-size
ep-size: ep
expert-parallel-size: ep
pipeline-parallel: pp
pipeline-parallel-size: pp
pp-size: pp
prefill-context-parallel-size: cp
tensor-parallel: tp
tensor-parallel-size: tp
tp-size: tp
