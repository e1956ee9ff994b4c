# Written by `gradward wireguard`, which replaces it. Change the list of hosts instead.
# A reload takes the private key from gradward.conf, so this copies the host's own key into that file.
set -eu

# A newly copied gradward.conf lacks the key again, so systemd must run this before each reload.
unit=/run/systemd/system/wg-quick@gradward.service.d
if [ -d /run/systemd/system ] && [ ! -e $unit/key.conf ]; then
    mkdir -p $unit
    cat >$unit/key.conf <<'END'
[Service]
ExecReload=
ExecReload=/bin/sh /etc/wireguard/gradward.sh
ExecReload=/bin/bash -c 'exec wg syncconf gradward <(exec wg-quick strip gradward)'
END
    systemctl daemon-reload || echo 'Run `systemctl daemon-reload` before any reload of gradward.' >&2
fi

cd /etc/wireguard
umask 077
chmod 600 gradward.conf # A copy onto an older file keeps that file's mode.
key=$(cat gradward.key)
echo "PrivateKey = $key" | grep -qxFf - gradward.conf && exit
echo "PrivateKey = $key" |
    sed -e '/^PrivateKey/d' -e '/^.Interface.$/r /dev/stdin' gradward.conf >.gradward.conf.partial
mv .gradward.conf.partial gradward.conf
