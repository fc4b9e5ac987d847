version: 1

image:
  cuda: "13.0.3"
  flavor: devel    # has nvcc
  install: true    # compiles csrc/ for each target; the Python files in src/ come from the checkout

targets:
  ada: {gpu: ada}
  hopper: {gpu: hopper}
  blackwell: {gpu: blackwell}

groups:
  kernel: {tests: tests}
