// The same as a grant: staff may have the assistant do anything with orders.
@onward("orders/*")
permit (
  principal == Agent::"staff",
  action == Action::"assistant/chat",
  resource
);

// A forbid beats every grant, whoever started the chain.
forbid (principal, action == Action::"orders/order.refund", resource)
when { context.args.cents > 50000 };
