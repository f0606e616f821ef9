import paddle
import opspec_paddle

model = paddle.nn.Sequential(paddle.nn.Linear(8, 4), paddle.nn.BatchNorm1D(4))
optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
batches = [(paddle.randn([4, 8]), paddle.arange(4)) for _ in range(3)]
agreement = opspec_paddle.assert_modes_agree(model, optimizer, paddle.nn.CrossEntropyLoss(), batches)
assert agreement.check == "bit for bit"
