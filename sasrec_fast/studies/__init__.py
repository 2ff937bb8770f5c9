"""The paper's experiments, on any log. Each study is a module with `run(lab) -> Result`."""
