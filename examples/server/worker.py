"""An ordinary training loop, with two lines changed: python worker.py HOST:PORT CREDENTIALS"""

import sys

import torch
from digits import TRAIN, VALIDATION, network

import gradward

address, credentials = sys.argv[1:]
model, (x, y) = network(), TRAIN
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
link = gradward.connect(address, model, optimizer, credentials=credentials)  # one

while not link.finished:  # two
    batch = torch.randint(len(y), (32,))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
    optimizer.step()

x, y = VALIDATION
print(f"accuracy: {(model(x).argmax(1) == y).float().mean():.1%}")
