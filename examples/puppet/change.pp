# Runs a command with the node drained, once for each revision.
# While there is no slot the request stays in the queue, and a later run of Puppet takes it up.
# Until then this resource fails, with status 4, so that nothing which depends on it runs too early.
define noderoll_change (
  Array[String[1], 1]                   $command,
  String[1]                             $revision,
  Enum['Never', 'IfRequired', 'Always'] $reboot = 'Never',
) {
  $agent = '/usr/bin/noderoll-agent'
  $change = ['--change', $title, '--revision', $revision]

  exec { "noderoll change ${title}":
    command => [$agent, 'run'] + $change + ['--no-wait', '--reboot', $reboot, '--'] + $command,
    unless  => [[$agent, 'status'] + $change],
    # The drain and the verification have deadlines of their own.
    timeout => 0,
  }
}

noderoll_change { 'containerd':
  command  => ['/usr/bin/systemctl', 'restart', 'containerd'],
  revision => '1',
}
