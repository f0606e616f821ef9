"""Recording a model. A folder named `record` would hide the function of that name."""
